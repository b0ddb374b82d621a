"""The methods by name."""

from genbound._certify.compression import COMPRESSION
from genbound._certify.holdout import HOLDOUT
from genbound._certify.pac_bayes import PAC_BAYES
from genbound._certify.pick_to_learn import PICK_TO_LEARN
from genbound._certify.recursive import RECURSIVE
from genbound._certify.single_draw import SINGLE_DRAW

METHODS = {
    "holdout": HOLDOUT,
    "pac-bayes": PAC_BAYES,
    "single-draw": SINGLE_DRAW,
    "compression": COMPRESSION,
    "pick-to-learn": PICK_TO_LEARN,
    "recursive": RECURSIVE,
}
