"""What an optimizer keeps for a parameter: a rule names its slots, and a codec stores them."""
