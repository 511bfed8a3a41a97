"""Callbacks for `learn`. Import each from its own module, or from the top of the package."""
