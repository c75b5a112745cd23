"""Steps that correct a network's output, and the selector that chooses among them."""
