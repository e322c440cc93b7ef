"""Showing results: tables, charts and the report."""
