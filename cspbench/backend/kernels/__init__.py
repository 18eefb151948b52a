"""The operations that come in two forms: Triton for a GPU, and plain torch, their reference."""
