"""The results that users hold: records that can show and save themselves."""
