"""Other programs that run sfumato. Nothing else imports them."""
