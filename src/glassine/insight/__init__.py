"""Tools that look into a model: where its time goes, where its numbers go wrong, and what the compiler did."""
