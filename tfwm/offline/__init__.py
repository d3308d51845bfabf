"""Policies learned from recorded data: by diffusion, flows or an energy, and with critics."""
