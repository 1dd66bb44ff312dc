"""Which tile runs: a table for each architecture, and the rules that choose from it."""
