"""From files to token ids: sources, layouts, encoding, the cache and the splits."""
