"""Users' images: reading their files, and the tokens that stand for them in a prompt."""

from sfumato.images.picture import BUDGETS, MAX_IMAGES, Picture, check_total
from sfumato.images.tokens import ImageToken, image_spans, outside_images

__all__ = ["BUDGETS", "MAX_IMAGES", "ImageToken", "Picture", "check_total", "image_spans", "outside_images"]
