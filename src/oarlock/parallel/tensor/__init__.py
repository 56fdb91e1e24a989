"""Tensor parallelism: parameters are DTensors, and layers compute on their local parts."""
