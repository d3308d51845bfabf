"""World models: the RSSM and TD-MPC2's latent model."""
