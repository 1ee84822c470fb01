"""Other tools' checkpoints. A reader knows one container, and repacks its weights as `Groups`."""
