"""HTML rendering, shared figures, display names and page templates."""
