"""corechecker for other training libraries. Import the module for yours."""
