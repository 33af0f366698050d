"""The MDP type, and its construction from arrays and files."""
