"""The typed settings of each method. Flags, recipe keys and Python arguments all derive from them."""
