"""Users' projects: making one from a recipe, and moving it to a newly installed reprotune."""
