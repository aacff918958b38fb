"""Whether a CUDA stack works. `live`, `paste` and `planned` each fill a `Stack`, and `rules` judges it."""
