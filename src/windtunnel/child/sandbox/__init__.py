"""Keeps the script from doing harm: its writes go to a scratch folder, and its trackers and uploads are off."""
