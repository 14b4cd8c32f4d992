"""What `eval` keeps in its folder: the answers, and the tables and figure made from them."""
