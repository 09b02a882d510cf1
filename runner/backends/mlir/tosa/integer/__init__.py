"""Statically quantized steps as the ops of TOSA's integer profile."""
