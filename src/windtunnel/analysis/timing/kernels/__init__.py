"""What each kernel costs on a card. One file models a family."""
