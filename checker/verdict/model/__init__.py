"""The verdict on a whole program or model."""
