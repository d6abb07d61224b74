"""A sealed study on a machine without a network: `bundle` packs it into one file, whose entry point is
`start`, and `slices` runs it there in pieces of limited length."""
