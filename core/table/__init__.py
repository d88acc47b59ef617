"""Output tables that survive a crash at any moment. See docs/tables.md."""
