"""Leave out the rows that no output depends on: those that nothing picks, and those of padding."""
