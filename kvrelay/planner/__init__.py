"""`kvrelay plan`: estimates whether disaggregation and prefix caching pay, from a model's config and hardware costs."""
