"""What the program is doing: phases, categories, modules, holders and failures."""
