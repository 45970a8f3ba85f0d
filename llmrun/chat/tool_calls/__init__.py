"""Tool calls: their definitions, formats, grammars and parser."""
