"""The machine around the program: files, threads and process defaults. None of it imports TensorFlow up front."""
