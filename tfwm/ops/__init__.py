"""Pure maths on tensors. Nothing here owns a variable."""
