"""Plans: the launches of a call, as plain data. Making one needs no device."""
