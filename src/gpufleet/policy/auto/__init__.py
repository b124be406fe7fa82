"""The stages that are our own. The `auto` preset is all of them together."""
