"""What every other package needs, with no heavy import.

`errors` has the one error that users meet, and `notes` the warnings, assumptions and refusals.
`options` declares the options that functions and commands share. `files` is the one way to write.
"""
