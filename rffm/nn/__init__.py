"""The classifier toolkit, on the module paths of rfml.nn."""
