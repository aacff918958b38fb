"""What the commands return. A field's name and meaning are promises to users."""
