"""What `init` does: draft a profile from logs, with the reason for each choice.

`samples` reads some rows of each table, and `outline` drafts a profile from them. The logs are then read
with that draft, and `screening` takes out the inputs that they show to be useless or not known in time.
"""
