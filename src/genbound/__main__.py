"""`python -m genbound`."""

from genbound._cli import main

if __name__ == "__main__":
    main()
