"""Llama 1 to 3, and the models that borrow its class, such as SmolLM2."""

from app.core.families.family import Family

FAMILIES = (Family("Llama", ("llama",)),)
