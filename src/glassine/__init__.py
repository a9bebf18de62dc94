"""glassine: a neural-network compiler and CPU runtime that you can see into."""
