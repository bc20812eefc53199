"""Mixture of experts: a router chooses, a dispatch moves the tokens, the experts compute."""
