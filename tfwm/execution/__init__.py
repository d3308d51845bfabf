"""How graphs run: `tf.function`, XLA, precision, devices and loops."""
