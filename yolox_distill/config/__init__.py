"""The declarations of all settings and flags. They import no torch, so that --help is quick."""
