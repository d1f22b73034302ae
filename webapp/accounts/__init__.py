"""Who may use the hub: users, their API tokens, and the settings of the hub itself."""
