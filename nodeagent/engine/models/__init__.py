"""Students: finding their files, loading them, and what each method makes of them."""
