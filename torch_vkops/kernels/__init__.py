"""The compiled shaders, their reflected interfaces, and plans: launches as plain data."""
