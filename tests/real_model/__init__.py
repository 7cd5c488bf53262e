"""A small real model, served by llama.cpp."""
