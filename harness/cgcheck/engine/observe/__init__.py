"""Records metadata, graphs and modes. It alters nothing, so any engine can be observed."""
