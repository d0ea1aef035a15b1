"""Host-side decisions: admission, budgets, pages, the prefix cache and draft length. No torch."""
