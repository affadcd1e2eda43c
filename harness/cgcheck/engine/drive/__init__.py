"""What alters an engine: its scheduler, its samplers and its drafts."""
