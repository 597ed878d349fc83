"""How each kernel's call fills its struct in api.h. Every module here is imported."""
