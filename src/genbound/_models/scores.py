"""Moved. The names here come from their new modules."""

from genbound._models.answers import check_logits as check_logits
from genbound._models.answers import check_score as check_score
