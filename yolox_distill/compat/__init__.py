"""What YOLOX's Exp files import, as thin translators into our settings, annotations and loader."""
